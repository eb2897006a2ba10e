"""Shards of work on Ray. Internal: users pass `ray=`."""

from kerascov.distributed.cluster import Cluster, check_ray, shard_size
from kerascov.distributed.shipping import check_travels

__all__ = ["Cluster", "check_ray", "check_travels", "shard_size"]
