"""The step as graphs: captured by Dynamo, traced with the rewrites, built by Inductor, and checked."""
