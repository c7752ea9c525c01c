//! The chair's record of who has come and what they offered. It does no I/O.
//!
//! Every guest that wrote is on the roll, even one whose entry failed the meeting, since it is owed
//! a reply. Only a guest whose entry was sound holds a rank.

use std::collections::{HashMap, HashSet};

use ringway_base::{Fault, MAX_WORLD};

use super::message::{Entry, Offer, Who};
use super::{MAX_OFFER_BYTES, faults};
use crate::store::tcp::Nonce;

const MAX_GUESTS: usize = 2 * MAX_WORLD as usize;

pub struct Roll {
    chair: Who,
    agreed: Vec<(String, String)>,
    guests: HashMap<Nonce, Attendee>,
    holders: Vec<Option<Who>>,
    offers: Vec<Option<Vec<u8>>>,
    offers_due: usize,
    /// Every rank that has been claimed, and the largest size: between them, whether more may come.
    claimed: HashSet<u32>,
    largest_size: u32,
    left: HashSet<Who>,
    /// The ranks that the meeting goes on without.
    excused: HashSet<u32>,
    present: usize,
}

struct Attendee {
    who: Who,
    replies: u32,
    present: bool,
}

impl Roll {
    pub fn new(chair: Who, size: u32, agreed: Vec<(String, String)>) -> Self {
        let mut holders = vec![None; size as usize];
        holders[0] = Some(chair.clone());
        Self {
            chair,
            agreed,
            guests: HashMap::new(),
            holders,
            offers: vec![None; size as usize],
            offers_due: size as usize,
            claimed: HashSet::from([0]),
            largest_size: size,
            left: HashSet::new(),
            excused: HashSet::new(),
            present: 0,
        }
    }

    /// Notes that a guest has come, and returns whether it is new. A rank that has left and come
    /// back is not: it is trying again, and wants the next attempt.
    pub fn sign_in(&mut self, nonce: Nonce, entry: &Entry) -> bool {
        let known = self.guests.contains_key(&nonce) || self.left.contains(&entry.who);
        if known || self.guests.len() == MAX_GUESTS {
            return false;
        }
        self.guests.insert(nonce, Attendee { who: entry.who.clone(), replies: 0, present: true });
        self.present += 1;
        self.claimed.insert(entry.who.rank);
        self.largest_size = self.largest_size.max(entry.size);
        true
    }

    /// Gives a guest its rank, and takes its first offer.
    pub fn seat(&mut self, entry: Entry) -> Result<(), Fault> {
        let Entry { who, size, agreed, offer } = entry;
        // A rank that could not read its settings has no sound ones to compare.
        if let Err(fault) = offer {
            return Err(faults::raised_by(&who, fault));
        }
        if size as usize != self.holders.len() {
            let sizes = [self.holders.len().to_string(), size.to_string()];
            return Err(faults::disagreement("the size of the job", [&self.chair, &who], sizes));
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
                return Err(faults::disagreement(name, [&self.chair, &who], values));
            }
        }
        self.accept(&who, offer)
    }

    /// Takes a rank's offer for this round.
    pub fn accept(&mut self, who: &Who, offer: Offer) -> Result<(), Fault> {
        let bytes = offer
            .and_then(|bytes| {
                faults::check_size("an offer", &bytes, MAX_OFFER_BYTES).map(|()| bytes)
            })
            .map_err(|fault| faults::raised_by(who, fault))?;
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
            self.excused.clone().into_iter().for_each(|rank| self.excuse(rank));
            offers
        })
    }

    /// Takes an empty offer for `rank` in every round in which it has made none.
    pub fn excuse(&mut self, rank: u32) {
        self.excused.insert(rank);
        self.claimed.insert(rank);
        if let Some(vacant @ None) = self.offers.get_mut(rank as usize) {
            (*vacant, self.offers_due) = (Some(Vec::new()), self.offers_due - 1);
        }
    }

    /// The guests that hold such ranks, and are still present.
    pub fn excused_guests(&self) -> Vec<Nonce> {
        let is_excused = |nonce: &Nonce| self.excused.contains(&self.guests[nonce].who.rank);
        self.present().into_iter().filter(is_excused).collect()
    }

    /// The ranks that have not offered in this round, ascending, with their holders.
    pub fn missing(&self) -> impl Iterator<Item = (u32, Option<&Who>)> {
        let ranks = (0..).zip(&self.holders).zip(&self.offers);
        ranks.filter(|(_, offer)| offer.is_none()).map(|((rank, who), _)| (rank, who.as_ref()))
    }

    /// The guest with this nonce, unless it has left.
    pub fn who(&self, nonce: Nonce) -> Option<Who> {
        self.guests.get(&nonce).filter(|guest| guest.present).map(|guest| guest.who.clone())
    }

    /// Notes that a guest has gone, and returns it if it was present.
    pub fn sign_out(&mut self, nonce: Nonce) -> Option<Who> {
        let guest = self.guests.get_mut(&nonce).filter(|guest| guest.present)?;
        guest.present = false;
        self.present -= 1;
        self.left.insert(guest.who.clone());
        Some(guest.who.clone())
    }

    pub fn present(&self) -> Vec<Nonce> {
        self.guests.iter().filter(|(_, guest)| guest.present).map(|(nonce, _)| *nonce).collect()
    }

    pub fn is_deserted(&self) -> bool {
        self.present == 0
    }

    pub fn expects_more(&self) -> bool {
        self.claimed.len() < self.largest_size as usize
    }

    /// The number of the next reply to a guest that is present.
    pub fn next_reply(&mut self, nonce: Nonce) -> Option<u32> {
        let guest = self.guests.get_mut(&nonce).filter(|guest| guest.present)?;
        guest.replies = guest.replies.checked_add(1)?;
        Some(guest.replies - 1)
    }
}
