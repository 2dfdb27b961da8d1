"""The plan, and the executors that run the one step of `canter.step`: eagerly, or as graphs."""
