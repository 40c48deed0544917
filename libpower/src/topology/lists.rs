//! Many short lists in one allocation.

use std::ops::Index;

#[derive(Clone, Debug)]
pub(crate) struct Lists<T> {
    /// List `i` is `items[bounds[i]..bounds[i + 1]]`.
    bounds: Vec<u32>,
    items: Vec<T>,
}

impl<T> Default for Lists<T> {
    fn default() -> Self {
        Lists::with_capacity(0)
    }
}

impl<T: Copy + Default> Lists<T> {
    /// Sorts items into `count` lists by their keys, keeping their order.
    pub fn by_key(count: usize, keyed: impl Iterator<Item = (usize, T)> + Clone) -> Lists<T> {
        // Until the items are placed, bounds[key + 1] is where the next one with that key goes.
        let mut bounds = vec![0u32; count + 1];
        keyed.clone().for_each(|(key, _)| bounds[key + 1] += 1);
        let mut total = 0;
        for bound in &mut bounds {
            total += std::mem::replace(bound, total);
        }
        let mut items = vec![T::default(); total as usize];
        keyed.for_each(|(key, item)| {
            items[bounds[key + 1] as usize] = item;
            bounds[key + 1] += 1;
        });
        Lists { bounds, items }
    }
}

impl<T> Lists<T> {
    pub fn with_capacity(items: usize) -> Lists<T> {
        Lists {
            bounds: vec![0],
            items: Vec::with_capacity(items),
        }
    }

    pub fn push(&mut self, list: impl IntoIterator<Item = T>) {
        self.items.extend(list);
        self.bounds.push(self.items.len() as u32);
    }

    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    /// The items of all lists, one list after another.
    pub fn items(&self) -> &[T] {
        &self.items
    }

    pub fn items_mut(&mut self) -> &mut [T] {
        &mut self.items
    }

    /// Every item with the number of its list.
    pub fn entries(&self) -> impl Iterator<Item = (usize, &T)> + Clone {
        (0..self.len()).flat_map(|list| self[list].iter().map(move |item| (list, item)))
    }
}

impl<T> Index<usize> for Lists<T> {
    type Output = [T];

    fn index(&self, list: usize) -> &[T] {
        &self.items[self.bounds[list] as usize..self.bounds[list + 1] as usize]
    }
}
