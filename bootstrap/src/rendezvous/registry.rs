//! The coordinator's record of who has joined and what they offered. It does no I/O.
//!
//! Every participant that asked to join is registered, even one whose request failed the rendezvous, because each
//! needs a reply. Only a participant whose request was valid holds a rank.

use std::collections::{HashMap, HashSet};

use ringway_base::{Fault, MAX_WORLD};

use super::faults;
use super::message::{Identity, JoinRequest, Missing, Offer};
use crate::store::tcp::Nonce;

const MAX_PARTICIPANTS: usize = 2 * MAX_WORLD as usize;

#[derive(Default)]
pub struct Registry {
    coordinator: Identity,
    agreed: Vec<(String, String)>,
    /// Every participant that has ever registered, and those of them that have not gone.
    seen: HashSet<Nonce>,
    present: HashMap<Nonce, Record>,
    holders: Vec<Option<Identity>>,
    offers: Vec<Option<Vec<u8>>>,
    offers_due: usize,
    /// Every rank that has been claimed, and the largest size claimed. Together they say whether more may come.
    claimed: HashSet<u32>,
    largest_size: u32,
    left: HashSet<Identity>,
    /// The ranks that the rendezvous goes on without.
    excluded: HashSet<u32>,
}

struct Record {
    who: Identity,
    /// How many replies it has had. `None` if it has a parent, which passes replies on to it.
    replies: Option<u32>,
    secret_request: Vec<u8>,
}

impl Registry {
    pub fn new(coordinator: Identity, size: u32, agreed: Vec<(String, String)>) -> Self {
        let mut holders = vec![None; size as usize];
        holders[0] = Some(coordinator.clone());
        Self {
            coordinator,
            agreed,
            holders,
            offers: vec![None; size as usize],
            offers_due: size as usize,
            claimed: HashSet::from([0]),
            largest_size: size,
            ..Self::default()
        }
    }

    /// Registers a participant, and returns whether it is new. A rank that left and came back is not new: it is
    /// trying again, and belongs to the next attempt.
    pub fn register(&mut self, nonce: Nonce, request: &JoinRequest, is_direct: bool) -> bool {
        let is_full = self.seen.len() == MAX_PARTICIPANTS;
        if is_full || self.left.contains(&request.who) || !self.seen.insert(nonce) {
            return false;
        }
        let (who, secret_request) = (request.who.clone(), request.secret_request.clone());
        self.present.insert(nonce, Record { who, replies: is_direct.then_some(0), secret_request });
        self.claimed.insert(request.who.rank);
        self.largest_size = self.largest_size.max(request.size);
        true
    }

    /// Checks a request to join. If it is valid, this assigns the rank and takes the first offer.
    pub fn admit(&mut self, request: JoinRequest) -> Result<(), Fault> {
        let JoinRequest { who, size, agreed, offer, .. } = request;
        // A rank that could not read its settings has none to compare.
        if let Err(fault) = offer {
            return Err(faults::raised_by(&who, &fault));
        }
        let differ =
            |what: &str, values| faults::disagreement(what, &self.coordinator, &who, values);
        if size as usize != self.holders.len() {
            let sizes = [self.holders.len().to_string(), size.to_string()];
            return Err(differ("the size of the job", sizes));
        }
        match self.holders.get_mut(who.rank as usize) {
            None => return Err(faults::protocol(&who, "is outside the world")),
            Some(Some(holder)) => return Err(faults::duplicate(holder, &who)),
            Some(vacant) => *vacant = Some(who.clone()),
        }
        for (name, _) in self.agreed.iter().chain(&agreed) {
            let values = [&self.agreed, &agreed].map(|settings| {
                settings.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
            });
            if values[0] != values[1] {
                let values = values.map(|value| value.unwrap_or("no value").to_owned());
                return Err(differ(name, values));
            }
        }
        self.accept(&who, offer)
    }

    /// Takes a rank's offer for this round.
    pub fn accept(&mut self, who: &Identity, offer: Offer) -> Result<(), Fault> {
        let bytes = faults::check_offer(offer).map_err(|fault| faults::raised_by(who, &fault))?;
        let Some(vacant @ None) = self.offers.get_mut(who.rank as usize) else {
            return Err(faults::protocol(who, "made two offers in one exchange"));
        };
        *vacant = Some(bytes);
        self.offers_due -= 1;
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.offers_due == 0
    }

    /// All offers in rank order, once they are in. That begins the next round.
    pub fn take_offers(&mut self) -> Option<Vec<Vec<u8>>> {
        self.is_complete().then(|| {
            self.offers_due = self.offers.len();
            let offers = self.offers.iter_mut().filter_map(Option::take).collect();
            self.excluded.clone().into_iter().for_each(|rank| self.exclude(rank));
            offers
        })
    }

    /// Continues without `rank`: its offer counts as empty in every round in which it makes none.
    pub fn exclude(&mut self, rank: u32) {
        self.excluded.insert(rank);
        self.claimed.insert(rank);
        if let Some(vacant @ None) = self.offers.get_mut(rank as usize) {
            (*vacant, self.offers_due) = (Some(Vec::new()), self.offers_due - 1);
        }
    }

    /// The participants whose ranks are excluded, and that have not left yet.
    pub fn excluded_participants(&self) -> Vec<Nonce> {
        let excluded = self.present.iter().filter(|(_, one)| self.excluded.contains(&one.who.rank));
        excluded.map(|(nonce, _)| *nonce).collect()
    }

    /// The ranks that have not offered in this round, ascending, with their holders.
    pub fn missing(&self) -> impl Iterator<Item = Missing<'_>> {
        let ranks = (0..).zip(&self.holders).zip(&self.offers);
        ranks.filter(|(_, offer)| offer.is_none()).map(|((rank, who), _)| (rank, who.as_ref()))
    }

    /// The participant with this nonce, unless it has left.
    pub fn who(&self, nonce: Nonce) -> Option<Identity> {
        self.present.get(&nonce).map(|record| record.who.clone())
    }

    /// Records that a participant has gone, and returns its identity if it was present.
    pub fn unregister(&mut self, nonce: Nonce) -> Option<Identity> {
        let Record { who, .. } = self.present.remove(&nonce)?;
        self.left.insert(who.clone());
        Some(who)
    }

    /// The participants that talk to the coordinator themselves, and have not left.
    pub fn direct(&self) -> impl Iterator<Item = Nonce> {
        self.present.iter().filter(|(_, one)| one.replies.is_some()).map(|(nonce, _)| *nonce)
    }

    pub fn is_direct(&self, nonce: Nonce) -> bool {
        self.present.get(&nonce).is_some_and(|record| record.replies.is_some())
    }

    /// Whether every rank that may come has come, and gone again.
    pub fn is_finished(&self) -> bool {
        self.is_empty() && self.claimed.len() >= self.largest_size as usize
    }

    pub fn is_empty(&self) -> bool {
        self.direct().next().is_none()
    }

    /// A participant's request for the job's secret, the first time that this is called.
    pub fn take_secret_request(&mut self, nonce: Nonce) -> Option<Vec<u8>> {
        let request = std::mem::take(&mut self.present.get_mut(&nonce)?.secret_request);
        (!request.is_empty()).then_some(request)
    }

    /// The number of the next reply to a direct participant.
    pub fn next_reply(&mut self, nonce: Nonce) -> Option<u32> {
        let replies = self.present.get_mut(&nonce)?.replies.as_mut()?;
        *replies = replies.checked_add(1)?;
        Some(*replies - 1)
    }
}
