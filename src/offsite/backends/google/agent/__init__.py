"""Google Cloud as a machine sees it. The client shares the modules that import nothing of offsite.agent."""
