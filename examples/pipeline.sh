#!/usr/bin/env bash
# Turns each line of stdin into a JSON record, all in one batch. Needs jq.
#
#     echo 'Maria has lived in Lisbon since 2019.' | examples/pipeline.sh [OPTION OF tokend serve...]
set -euo pipefail

schema='{
  "type": "object",
  "properties": {"name": {"type": "string", "maxLength": 40}, "city": {"type": "string", "maxLength": 40}},
  "required": ["name", "city"],
  "additionalProperties": false
}'

# With no session named, every command runs beside the others. Answers come as they finish, so they are sorted by id.
jq -Rnc --argjson schema "$schema" '
  foreach inputs as $line (0; . + 1; {
    op: "generate",
    id: .,
    messages: [{role: "user", content: "Give the name and the city in this sentence as JSON.\n\n\($line)"}],
    json_schema: $schema
  })' |
  tokend serve "$@" |
  jq -nc '[inputs | select(.event == "done")] | sort_by(.id)[] | {line: .id} + (.text | fromjson)'
