"""The requests that make, find and end VMs and TPUs."""
