"""Running requests on a model: the scheduler, paged state, the runner and its graphs, and the sampler."""
