"""Google Cloud as a machine sees it. The client shares `rest` and `bucket`."""
