"""Google Cloud: GPU VMs and TPUs, through plain REST with gcloud's token."""
