"""The processes that run one attempt: dispatcher, keeper, supervisor, watchdog and runner."""
