"""Running a finished job again without recording it, for `sealbook repair` and `sealbook reproduce`."""
