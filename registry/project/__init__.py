"""Lists and hashes the files of a user's project on this host, and records which of them a process opens."""
