//! The calls about single GPUs: the inventory, assignments and partitioning.

calls! {}
