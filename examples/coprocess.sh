#!/usr/bin/env bash
# A chat with the daemon as a coprocess: each line of stdin is a turn. Needs bash 4 and jq.
#
#     examples/coprocess.sh [OPTION OF tokend serve...]
set -euo pipefail

coproc daemon { exec tokend serve "$@"; }
pid=$!
# Bash closes a coprocess's descriptors as soon as it ends, even with events unread, so keep copies.
exec {events}<&"${daemon[0]}" {commands}>&"${daemon[1]}"
original=${daemon[1]}
exec {original}>&-

read -r greeting <&"$events"
[[ $(jq -r .event <<<"$greeting") == ready ]] || exit 2 # the daemon has said why on stderr

while IFS= read -r turn || [[ $turn ]]; do
  jq -nc --arg turn "$turn" \
    '{op: "generate", session: "chat", append: true, messages: [{role: "user", content: $turn}]}' >&"$commands"
  # One jq for the whole answer; the loop feeds it up to the command's last event.
  while IFS= read -r event; do
    printf '%s\n' "$event"
    [[ $event != '{"event":"done"'* && $event != '{"event":"error"'* ]] || break
  done <&"$events" | jq -j --unbuffered 'if .event == "token" then .text else "\n" end'
done

exec {commands}>&- # at the end of its input the daemon exits, with status 1 if a command failed
wait "$pid"
