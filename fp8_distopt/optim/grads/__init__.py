"""From autograd to summed gradient shards: hooks, reduce-scatters, the norm and the pending factor."""
