"""`tandem batch`: the command, its two files, and the lines of OpenAI's Batch API."""
