//! Sends a request's head and body together. Apart, they cost a packet each and wake the server twice.

use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replies {
    Awaited,
    /// A request then ends in the error `Sent`, since ureq knows no other way to stop there.
    Ignored,
}

#[derive(Debug, thiserror::Error)]
#[error("the request is sent")]
pub struct Sent;

#[derive(Debug)]
pub struct Gather(pub Replies);

impl<In: Transport> Connector<In> for Gather {
    type Out = Gathering<In>;

    fn connect(
        &self,
        _: &ConnectionDetails,
        chained: Option<In>,
    ) -> Result<Option<Gathering<In>>, ureq::Error> {
        Ok(chained.map(|inner| Gathering {
            inner,
            replies: self.0,
            unsent: Vec::new(),
        }))
    }
}

/// Holds output back until it fills a buffer, or an answer is awaited.
#[derive(Debug)]
pub struct Gathering<T> {
    inner: T,
    replies: Replies,
    unsent: Vec<u8>,
}

impl<T: Transport> Gathering<T> {
    fn flush(&mut self, timeout: NextTimeout) -> Result<(), ureq::Error> {
        let unsent = std::mem::take(&mut self.unsent);
        for part in unsent.chunks(self.inner.buffers().output().len()) {
            self.inner.buffers().output()[..part.len()].copy_from_slice(part);
            self.inner.transmit_output(part.len(), timeout)?;
        }
        Ok(())
    }
}

impl<T: Transport> Transport for Gathering<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        let output = self.inner.buffers().output();
        self.unsent.extend_from_slice(&output[..amount]);
        if self.unsent.len() >= output.len() {
            self.flush(timeout)?;
        }
        Ok(())
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.flush(timeout)?;
        // Over TLS, hanging up on unread session tickets would reset the connection.
        if self.replies == Replies::Ignored && !self.is_tls() {
            return Err(ureq::Error::Other(Box::new(Sent)));
        }
        self.inner.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}
