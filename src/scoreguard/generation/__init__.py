"""Score tables from images: the survey, shards, run folders and Ray."""
