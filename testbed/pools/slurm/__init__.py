"""Slurm with typed GRES: Debian 12's with no accounts, or a later suite's with slurmdbd."""

from testbed.pools.slurm.cluster import Slurm

POOL = Slurm
