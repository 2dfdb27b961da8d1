"""The compiled step: capture by Dynamo, one graph around it, native code by Inductor."""
