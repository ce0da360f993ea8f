"""From updated shards to whole weights on every rank: FP8 storage and scales, gathers, module hooks."""
