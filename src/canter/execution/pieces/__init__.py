"""Where the step cannot be one graph, the largest modules that can be captured run as graphs of their own."""
