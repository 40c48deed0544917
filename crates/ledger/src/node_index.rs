//! How the parts of the ledger refer to a node or a GPU.

use std::ops::{Index, IndexMut};

use crate::shared::Shared;

/// A node's position in `Nodes`. Nodes are never removed, so it stays valid until the server stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeIndex(pub usize);

/// A GPU, by its node and its position in the node's list. It is valid until that list changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GpuSlot(pub NodeIndex, pub usize);

/// What one part keeps for each node. A node that it has never written to has the default.
#[derive(Clone, Debug, Default)]
pub struct PerNode<T> {
    items: Vec<Shared<T>>,
    default: T,
}

impl<T: Clone> PerNode<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter().map(|item| &**item)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut().map(|item| &mut **item)
    }
}

impl<T> Index<NodeIndex> for PerNode<T> {
    type Output = T;

    fn index(&self, node: NodeIndex) -> &T {
        self.items.get(node.0).map_or(&self.default, |item| item)
    }
}

impl<T> Index<GpuSlot> for PerNode<Vec<T>> {
    type Output = T;

    fn index(&self, GpuSlot(node, at): GpuSlot) -> &T {
        &self[node][at]
    }
}

impl<T: Clone> IndexMut<GpuSlot> for PerNode<Vec<T>> {
    fn index_mut(&mut self, GpuSlot(node, at): GpuSlot) -> &mut T {
        &mut self[node][at]
    }
}

impl<T: Clone + Default> IndexMut<NodeIndex> for PerNode<T> {
    fn index_mut(&mut self, node: NodeIndex) -> &mut T {
        if self.items.len() <= node.0 {
            self.items.resize_with(node.0 + 1, Shared::default);
        }
        &mut self.items[node.0]
    }
}
