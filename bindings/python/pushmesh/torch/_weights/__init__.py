"""Versions of a state_dict, from a trainer to inference processes. See docs/reference/weights.md.

Each rank of a `WeightPublisher` copies its shards into a `Snapshot`, and a `Manifest` says which
rank has what. The first rank's `Tracker` knows who reads which version. A `WeightSubscriber` cuts
what it wants into the pieces of a `Plan`. Its `Download` reads each from the `Relay` of a reader
that began earlier, or else from the trainer.
"""
