"""An archive in Amazon S3, or in any store that speaks its protocol. It is no kind of target, and serves them all."""
