//! Disjoint sets, also known as union-find.

/// The numbers below some count, in sets that can be joined.
#[derive(Clone, Debug)]
pub(crate) struct Sets {
    parents: Vec<usize>,
    count: usize,
}

impl Sets {
    /// Each number in a set of its own.
    pub(crate) fn new(count: usize) -> Self {
        Self { parents: (0..count).collect(), count }
    }

    /// How many sets there are.
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// The lowest number in the set of `member`.
    pub(crate) fn find(&mut self, mut member: usize) -> usize {
        while self.parents[member] != member {
            self.parents[member] = self.parents[self.parents[member]];
            member = self.parents[member];
        }
        member
    }

    /// Joins the sets of two numbers, and returns whether they were apart.
    pub(crate) fn join(&mut self, a: usize, b: usize) -> bool {
        let (a, b) = (self.find(a), self.find(b));
        self.parents[a.max(b)] = a.min(b);
        self.count -= usize::from(a != b);
        a != b
    }
}
