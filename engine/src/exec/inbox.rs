//! Taking one peer's frames off its link, and passing each to its group.

use ringway_transport::link::{Fate, Header, Kind, Sink};

use super::event::ExecEvent;
use super::group::GroupState;
use super::groups::{Found, Groups, MAX_UNJOINED};
use super::links::{Link, Route};
use super::resources::Resources;
use crate::memory::Memory;
use crate::operation::GroupKey;

/// A frame up to this long arrives more or less at once.
const LONG_FRAME_BYTES: u32 = 4 << 10;
const NO_GROUP: GroupKey = GroupKey(usize::MAX);

pub struct Inbox<'a, M> {
    peer: u32,
    groups: &'a mut Groups<M>,
    res: &'a mut Resources<M>,
    /// The payload of the peer's goodbye, once that has come.
    goodbye: Option<Vec<u8>>,
}

/// Reads the link to `peer` once, and returns whether anything came of that.
#[inline]
pub fn read<M: Memory>(
    peer: u32,
    groups: &mut Groups<M>,
    res: &mut Resources<M>,
    spare: &mut [u8],
) -> bool {
    let (now, mut inbox) = (res.now, Inbox { peer, groups, res, goodbye: None });
    let result = Link::read(&mut inbox, |inbox| inbox.res.links.link(peer), spare, now);
    let link = inbox.res.links.link(peer);
    if let Ok(0) = result {
        if link.has_output() {
            res.links.mark_dirty(peer);
        }
        return false;
    }
    let (has_acknowledged, owes) = (link.has_acknowledged(), link.owes_acknowledgement());
    if has_acknowledged {
        inbox.release_acknowledged();
    }
    if owes {
        inbox.res.links.note_owing(peer, now);
    }
    let goodbye = inbox.goodbye.map(|cause| ExecEvent::Goodbye { peer, cause });
    res.events.extend(goodbye);
    match result {
        Err(error) => res.events.push_back(ExecEvent::LinkFailed(peer, error)),
        Ok(_) if res.links.awaits_goodbye_ack(peer) && res.links.link(peer).is_delivered() => {
            res.events.push_back(ExecEvent::GoodbyeAcknowledged(peer));
        }
        Ok(_) => res.links.mark_dirty(peer),
    }
    true
}

impl<M: Memory> Inbox<'_, M> {
    /// Finishes the sends that the peer has acknowledged.
    fn release_acknowledged(&mut self) {
        loop {
            let (link, pool) = self.res.links.with_pool(self.peer);
            let ((payload, len), fate) = match link.pop_acknowledged(pool) {
                Some(frame) => (frame, Fate::Acknowledged),
                None => match link.pop_borrowed() {
                    Some(frame) => (frame, Fate::Released),
                    None => return,
                },
            };
            self.groups.sent((payload, len, fate), self.res);
        }
    }

    /// A frame's group, unless that has stopped or been closed since the frame began.
    #[inline]
    fn live(&mut self, key: GroupKey, header: &Header) -> Option<&mut GroupState<M>> {
        self.groups.live(key).filter(|group| group.id() == header.group)
    }
}

impl<M: Memory> Sink for Inbox<'_, M> {
    type Cursor = (GroupKey, Route);

    fn begin(&mut self, header: &Header) -> Result<Self::Cursor, String> {
        let kind = header.kind().ok_or("a frame of an unknown kind")?;
        self.res.links.count_frame(kind);
        // This comes first, since the frame's data may overwrite what it acknowledges.
        let link = self.res.links.link(self.peer);
        link.note_acknowledged(header)?;
        if link.has_acknowledged() {
            self.release_acknowledged();
        }
        if let Kind::StepTarget | Kind::MessageTarget = kind {
            self.res.links.link(self.peer).accept_target(header);
            return Ok((NO_GROUP, Route::Discard));
        } else if let Kind::Goodbye | Kind::Closed | Kind::Ack = kind {
            let cause = (header.len > 0).then(|| self.res.arena.reserve(header.len as usize));
            return Ok((NO_GROUP, cause.map_or(Route::Discard, Route::Hold)));
        }
        let key = match self.groups.find(header.group) {
            Found::Key(key) => key,
            Found::Closed => NO_GROUP,
            Found::TooMany => {
                return Err(format!("data for over {MAX_UNJOINED} groups that were not made here"));
            }
        };
        let route = self.groups.run(key, self.res, |group, res| {
            let route = group.begin_frame(self.peer, header, res)?;
            // A grant on a long frame should not wait for the frame's end.
            if header.len > LONG_FRAME_BYTES && !matches!(route, Route::Hold(_)) {
                group.act(res, |_, _, _| Ok(()))?;
            }
            Ok(route)
        });
        Ok(route.map_or((NO_GROUP, Route::Discard), |route| (key, route)))
    }

    fn place(
        &mut self,
        header: &Header,
        (key, route): &Self::Cursor,
        offset: usize,
    ) -> Option<&mut [u8]> {
        match route {
            Route::Place(step) => {
                self.live(*key, header)?.collectives_mut().place(header, *step, offset)
            }
            Route::Deliver(transfer) => {
                self.live(*key, header)?.messages_mut().place(*transfer, offset)
            }
            Route::Hold(room) => Some(&mut self.res.arena.bytes(room)[offset..]),
            Route::Discard | Route::Reduce(_) => None,
        }
    }

    fn take(&mut self, header: &Header, (key, route): &Self::Cursor, offset: usize, bytes: &[u8]) {
        let group = self.groups.live(*key).filter(|group| group.id() == header.group);
        if let (Route::Reduce(step), Some(group)) = (route, group) {
            // Only a user's function can fail, and the frames for one are held instead.
            self.res
                .reductions
                .time(|| group.collectives_mut().absorb(header, *step, offset, bytes));
        }
    }

    fn end(&mut self, header: &Header, (key, route): Self::Cursor) -> Result<(), String> {
        let (peer, mut cause) = (self.peer, Vec::new());
        self.res.links.link(peer).end_frame(header);
        if self.live(key, header).is_some() {
            self.groups.run(key, self.res, |group, res| group.end_frame(peer, header, route, res));
            return Ok(());
        } else if let Route::Hold(room) = route {
            cause.extend_from_slice(if key == NO_GROUP {
                self.res.arena.bytes(&room)
            } else {
                &[]
            });
            self.res.arena.release(room);
        }
        match header.kind() {
            Some(Kind::Goodbye) => self.goodbye = Some(cause),
            Some(Kind::Closed) => self.res.events.push_back(ExecEvent::GroupClosed {
                peer,
                group: header.group,
                cause,
            }),
            _ => {}
        }
        Ok(())
    }
}
