"""The limits on what one call may bring. docs/admin/security.md lists them."""

MESSAGE_BYTES = 32 * 1024**2
BATCH = 10_000  # jobs or ids in one call; `Client` splits longer lists
ARRAY_TASKS = 1_000_000
NAME_BYTES = 1024  # also tags, idempotency keys, and the names of users, models, labels and nodes
COMMAND_BYTES = 2 * 1024**2
ENVIRONMENT_BYTES = 2 * 1024**2
START_BYTES = 2 * 1024**2 - 64 * 1024  # for the two together; it leaves room for Duetto's own variables
LEAST_MEMORY = 1024**2
WORD_BYTES = 128 * 1024 - 1  # one argument or variable: the kernel's own limit
METADATA_BYTES = 64 * 1024
FILES_BYTES = 4 * 1024**2  # the script and the files that are stored with one job
FILES = 100
FILE_NAME_BYTES = 255
PATH_BYTES = 4096
DESTINATIONS = 20  # of one job's notifications
DEPENDENCIES = 10_000
CHOICES = 10_000  # models, labels, hosts or speeds of one job
RETRIES = 1_000
LONGEST = 10 * 366 * 86400  # any duration
