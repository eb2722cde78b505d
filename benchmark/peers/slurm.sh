# What people write by hand: copy the code over the last copy, and submit it.
set -eu
rsync -a --exclude .git ./ "$1:project"
ssh "$1" "cd project && sbatch --gres=gpu:1 --time=5 --wrap 'bash train.sh'"
