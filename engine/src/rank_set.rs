//! A set of ranks that is small enough to send to all of them.

use bincode::{Decode, Encode};

/// Ranks by their numbers in the world, one bit each.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct RankSet(Vec<u64>);

impl RankSet {
    pub fn contains(&self, rank: u32) -> bool {
        self.0.get(rank as usize / 64).is_some_and(|word| word >> (rank % 64) & 1 == 1)
    }

    pub fn insert(&mut self, rank: u32) {
        let word = rank as usize / 64;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (rank % 64);
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, rank: u32) -> bool {
        let was_there = self.contains(rank);
        if was_there {
            self.0[rank as usize / 64] &= !(1 << (rank % 64));
        }
        was_there
    }

    pub fn retain(&mut self, keep: impl Fn(u32) -> bool) {
        *self = self.iter().filter(|&rank| keep(rank)).collect();
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + Clone {
        (0..).zip(&self.0).flat_map(|(index, &word): (u32, _)| {
            let words = std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)));
            words.take_while(|&word| word != 0).map(move |word| 64 * index + word.trailing_zeros())
        })
    }
}

impl FromIterator<u32> for RankSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        let mut set = Self::default();
        ranks.into_iter().for_each(|rank| set.insert(rank));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_come_back_in_order() {
        let mut set = RankSet::from_iter([200, 63, 0, 64, 63]);
        assert_eq!((Vec::from_iter(set.iter()), set.len()), (vec![0, 63, 64, 200], 4));
        assert!(set.remove(64) && !set.remove(64) && !set.remove(9999));
        set.retain(|rank| rank > 200);
        assert!(set.is_empty());
    }
}
