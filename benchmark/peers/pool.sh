# What people write by hand: ask each host for a free GPU, copy the code over the last copy, start it in tmux.
set -eu
for host; do
    gpu=$(ssh "$host" nvidia-smi --query-gpu=index,memory.used --format=csv,noheader,nounits |
        while IFS=', ' read -r index used; do ((used > 1000)) || echo "$index"; done)
    [[ -z $gpu ]] || break
done
rsync -a --exclude .git ./ "$host:project"
ssh "$host" "tmux new-session -d -c project 'CUDA_VISIBLE_DEVICES=${gpu%%$'\n'*} bash train.sh'"
