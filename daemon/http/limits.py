"""The limits that docs/http.md states."""

MIB = 1 << 20

HEADER_BYTES = 64 * 1024
BODY_BYTES = 16 * MIB
BODY_VALUES = 1 << 21  # commas and opening brackets, which bound what parsing a body can allocate
CHOICES = 128  # of one request: its prompts times `n`
# The daemon runs 64 commands at once, so a few requests with many choices must not be able to take them all.
CHOICES_AT_ONCE = 16  # of one request
SPARE_LANES = 32  # for all requests' choices together, besides the one that each request can always run
COPIED_BYTES = 64 * MIB  # the body's size times `n`, as each choice is a command with its own copy of the prompt
TOP_LOGPROBS = 20
CONNECTIONS = 4096

REQUEST_SECONDS = 30  # for a whole request to arrive, from connecting or from the end of the last answer
IDLE_SECONDS = 20  # for the next request on a connection to begin
STALL_SECONDS = 30  # for which a client may leave an answer unread once the socket's buffers are full

STORED_RESPONSES = 256
STORED_BYTES = 64 * MIB
