//! A set of ranks that is small enough to send to all of them.

use bincode::{Decode, Encode};

/// Ranks by their numbers in the world, one bit each.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct RankSet(Vec<u64>);

impl RankSet {
    /// Whether `rank` is in it.
    pub fn contains(&self, rank: u32) -> bool {
        self.0.get(rank as usize / 64).is_some_and(|word| word >> (rank % 64) & 1 == 1)
    }

    /// Adds `rank`.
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

    /// Removes the ranks for which `keep` is false.
    pub fn retain(&mut self, keep: impl Fn(u32) -> bool) {
        *self = self.iter().filter(|&rank| keep(rank)).collect();
    }

    /// Adds the ranks of `other`.
    pub fn add_all(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }

    /// Its ranks that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        let theirs = other.0.iter().chain(std::iter::repeat(&0));
        Self(self.0.iter().zip(theirs).map(|(ours, theirs)| ours & !theirs).collect())
    }

    /// Its ranks that are in `other` too.
    pub fn within(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours & theirs).collect())
    }

    /// Removes the ranks from `size` on, which a peer's set may have.
    pub fn truncate(&mut self, size: u32) {
        self.0.truncate(size.div_ceil(64) as usize);
        if let Some(last) = self.0.get_mut(size as usize / 64) {
            *last &= (1 << (size % 64)) - 1;
        }
    }

    /// How many ranks it has.
    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether it has none.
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
        let other = RankSet::from_iter([0, 5]);
        assert!(set.without(&other).iter().eq([63, 200]) && other.within(&set).iter().eq([0]));
        set.add_all(&other);
        set.truncate(200);
        assert!(set.iter().eq([0, 5, 63]));
        set.retain(|rank| rank > 200);
        assert!(set.is_empty());
    }
}
