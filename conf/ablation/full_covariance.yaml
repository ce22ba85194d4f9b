# @package _global_
# It runs on the reference, tens of times slower than the others.
model: {covariance: full}
