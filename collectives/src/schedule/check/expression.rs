//! Interned expressions: two are the same tree, operand order included, exactly if their ids match.

use std::mem;
use std::num::NonZeroU32;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Fault;
use crate::schedule::Order;

/// One rank's input, or a combination of two expressions. It does not say of which block, so the
/// blocks that are reduced alike share their expressions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Expression(NonZeroU32);

impl Expression {
    pub fn input(rank: u32) -> Self {
        Self::at(rank as usize)
    }

    fn at(index: usize) -> Self {
        let id = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
        Self(id.expect("there are fewer than 2^32 expressions"))
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

pub struct Expressions {
    /// The inputs, by rank, and then the combinations.
    terms: Vec<Term>,
    interned: FxHashMap<[Expression; 2], Expression>,
}

#[derive(Clone, Copy)]
struct Term {
    operands: Option<[Expression; 2]>,
    weight: u32,
}

impl Expressions {
    pub fn new(size: usize) -> Self {
        let terms = vec![Term { operands: None, weight: 1 }; size];
        Self { terms, interned: FxHashMap::default() }
    }

    pub fn reduce(&mut self, order: Order, mine: Expression, theirs: Expression) -> Expression {
        let (left, right) = if order == Order::MineFirst { (mine, theirs) } else { (theirs, mine) };
        let weight = self.weight(left).saturating_add(self.weight(right));
        *self.interned.entry([left, right]).or_insert_with(|| {
            self.terms.push(Term { operands: Some([left, right]), weight });
            Expression::at(self.terms.len() - 1)
        })
    }

    /// How many inputs it has, repeats included.
    pub fn weight(&self, expression: Expression) -> u32 {
        self.terms[expression.index()].weight
    }

    /// Checks that its inputs are those of the `owed` ranks, once each.
    pub fn audit(&self, expression: Expression, owed: Range<u32>) -> Result<(), Fault> {
        let mut seen = vec![false; owed.len()];
        let mut unvisited = vec![expression];
        while let Some(next) = unvisited.pop() {
            if let Some([left, right]) = self.terms[next.index()].operands {
                unvisited.extend([right, left]);
                continue;
            }
            let of = next.index() as u32;
            if !owed.contains(&of) {
                return Err(Fault::StrayContribution { of });
            }
            if mem::replace(&mut seen[(of - owed.start) as usize], true) {
                return Err(Fault::DoubledContribution { of });
            }
        }
        let lost = owed.zip(seen).find(|&(_, seen)| !seen);
        lost.map_or(Ok(()), |(of, _)| Err(Fault::LostContribution { of }))
    }
}
