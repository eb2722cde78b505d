"""What the making of VMs and of TPUs has in common."""
