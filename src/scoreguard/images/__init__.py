"""Images in: files, folders, parquet, archives, arrays and data sets, through one decoder."""
