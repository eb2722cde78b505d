"""What both the client and the hosts need to use S3."""
