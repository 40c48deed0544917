//! What the web page draws: the topology as a tree, and samples for its charts.
