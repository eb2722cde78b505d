# Prepares a node's mounts for containerd and the kubelet. Arguments: CPUs, GiB of memory, then the cgroup hierarchies.
set -eu
cpus=$1 memory=$2
shift 2

# runc must not find the outer cgroups, even under another mount.
umount --lazy /sys
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
for options; do
    mount --mkdir -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${options#name=}"
done

# Covers the file $1 with standard input.
cover() {
    local copy=/run/cover${1//\//-}
    cat >"$copy"
    mount --bind -o ro "$copy" "$1"
}

# The kubelet wants these values, and the real settings are not the lab's to change.
cover /proc/sys/kernel/panic <<<10
cover /proc/sys/kernel/panic_on_oops <<<1
cover /proc/sys/kernel/keys/root_maxbytes <<<25000000
cover /proc/sys/kernel/keys/root_maxkeys <<<1000000
cover /proc/sys/vm/overcommit_memory <<<1
cover /proc/sys/vm/panic_on_oom <<<0

# The size that the kubelet reports. Containers see the real one.
sed "s/^MemTotal:.*/MemTotal: $((memory << 20)) kB/" /proc/meminfo | cover /proc/meminfo
online=$(</sys/devices/system/cpu/online)
mount -t tmpfs tmpfs /sys/devices/system
cd /sys/devices/system
mkdir -p $(seq -f cpu/cpu%g/topology 0 $((cpus - 1)))
echo "$online" >cpu/online  # The kubelet pins its pods to these, so they must be real.
for ((cpu = 0; cpu < cpus; cpu++)); do
    echo $cpu >cpu/cpu$cpu/topology/core_id
    echo 0 >cpu/cpu$cpu/topology/physical_package_id
done

mount --mkdir --bind -o ro /mnt /run/mnt-read-only
mount --make-rshared /
