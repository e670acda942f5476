"""Checkpoints on disk: the full file and the sharded folder. Nothing here needs Lightning.

The sharded folder has the format of `torch.distributed.checkpoint` (DCP), so torch's own tools open it. This package
still writes and reads that format itself, for three reasons:

- DCP's reader loads each stored chunk whole, and then copies out the part it wants. Ours reads only the bytes of that
  part, straight into their place, and from an object store in few requests.
- DCP overwrites a checkpoint's data files in place. Ours writes files under new names and then replaces the index, so a
  crash during a save leaves the earlier checkpoint complete.
- DCP unpickles its index without restriction. Ours runs no code from the file.

Only `index.py` knows the form of the index, and the tests open our folders with torch's reader.
"""
