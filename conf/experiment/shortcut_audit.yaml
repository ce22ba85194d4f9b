# @package _global_
# The same model on whole images, on their border alone, and on their centre alone. Add data=.
name: shortcut_audit
data: {resize: stretch} # padding would take the border's place
then: [explain]
explain: {examples: 4, images: 200, methods: []}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.region: all,border,centre
