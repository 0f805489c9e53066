"""The released path of `tandem.cluster.runtime.private_ray`."""

from tandem.cluster.runtime.private_ray import PrivateRay, restore_home

__all__ = ["PrivateRay", "restore_home"]
