"""The launching side of `hydra/launcher=offsite`. The plugin and the job's side are in hydra_plugins/."""
