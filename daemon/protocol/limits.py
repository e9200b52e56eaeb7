"""The limits that protocol.md states."""

MIB = 1 << 20

LINE_BYTES = 64 * MIB
LINE_VALUES = 1 << 21  # JSON values on one line, which bounds what parsing it can allocate
NESTING = 128

NAME_CHARS = 4096  # of an id, a session, a snapshot's name or path, and a stop string
STOPS = 1024
LIST_ITEMS = 1 << 16  # messages, tools, files, choices, continuations, inputs and documents
ENCODED_TOKENS = 1 << 22  # in one `embed` or `rerank`
VECTOR_NUMBERS = 1 << 22  # in one `done.embeddings`
LOGPROBS = 1024
PROMPT_LOGPROBS = 1 << 19  # in one `done`, alternatives included
HINT_CHARS = MIB  # of a prediction, a regex or a grammar
CONVERSATION_BYTES = 256 * MIB  # of a session's messages as JSON, which is what a snapshot holds

IMAGES = 128  # in one conversation
IMAGE_BYTES = 32 * MIB  # of one image's file
HELD_IMAGE_BYTES = 1024 * MIB  # of the files of all sessions, named snapshots and running commands
IMAGE_ROW_BYTES = 256 * MIB  # of the embeddings that are kept for images that may come again
FIRST_IMAGE_ID = 1 << 30  # ids from here on stand for the rows of images

SESSIONS = 4096
SNAPSHOTS = 4096  # named ones
RUNNING_COMMANDS = 64  # of each priority; the rest wait

# For each client. Past any of the first three, its next line is left unread until there is room.
PENDING_COMMANDS = 20_000
PENDING_BYTES = 64 * MIB
UNSENT_BYTES = 32 * MIB
CONGESTED_BYTES = MIB  # unsent events past which its commands pause

CLIENTS = 256
