# @package _global_
defaults:
  - override /tuned: covid
  - override /data: covid
  - override /model: vmg_plus
name: best_covid
