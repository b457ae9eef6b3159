"""Every use of the internals of torch, torchdata, Lightning, Accelerate and multiprocessing."""
