"""What a decode's last step says of the tokens that come after it.

A rejected draft's row ran at the right position with a wrong token, and still often draws the token that will really
come next, as in Jacobi decoding. And the token that follows a drawn one is often among that draw's runners-up: where
"very" is drawn, "good" was close.
"""

from collections.abc import Sequence

from tokend.kernels.sampling import Pick

# In the units of memory.py's votes, and fitted with them.
_DRAWN_VOTE, _RANKED_VOTE = 0.05, 0.005
_RANKED_FACTOR = 3.0  # on all of a token's votes, for each of the two rows that ranks it


def add_votes(votes: dict[int, float], picks: Sequence[Pick], previous: int) -> None:
    """For the token after `previous`. `picks[0]` was drawn for that one's position, and `picks[1]` for the next.

    It multiplies the votes that are there already, so it comes last.
    """
    if len(picks) > 1 and (drawn := picks[1].token) is not None and drawn != previous:
        votes[drawn] = votes.get(drawn, 0.0) + _DRAWN_VOTE
    for pick in picks[:2]:
        for token, _ in pick.ranking:
            if token != previous:
                votes[token] = (votes.get(token, 0.0) + _RANKED_VOTE) * _RANKED_FACTOR
