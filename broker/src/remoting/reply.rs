//! Writes frames, and turns the engine's errors into the protocol's outcomes.

use bytes::BufMut;
use serde::Serialize;

use super::{
    codes::outcome,
    frame::{Command, Encoding, FRAME_BYTES_MAX, ONE_WAY, RESPONSE},
};
use crate::engine::Error;

/// That of RocketMQ 5.3.3. Clients use SQL filters only with a broker that names a recent one.
pub const VERSION: i16 = 479;
/// Leaves room in a frame for the header of any response.
pub const BODY_BYTES_MAX: usize = FRAME_BYTES_MAX - (4 << 10);

pub type Answer = Result<Reply, Refusal>;

#[derive(Debug, Default)]
pub struct Reply {
    pub code: i32,
    pub remark: String,
    pub fields: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

#[derive(Debug)]
pub struct Refusal {
    pub code: i32,
    pub remark: String,
    /// The client would mistake any answer, so the connection is closed instead.
    pub hangs_up: bool,
}

/// Where the answer to a request goes.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    encoding: Encoding,
    opaque: i32,
    wanted: bool,
}

/// Writes the fields of a header.
#[derive(Debug)]
pub struct FieldWriter<'a> {
    out: &'a mut Vec<u8>,
    encoding: Encoding,
    first: bool,
}

impl Reply {
    pub fn field(name: &'static str, value: impl ToString) -> Self {
        Self { fields: vec![(name, value.to_string())], ..Self::default() }
    }

    pub fn body(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::default() }
    }

    pub fn json(value: &impl Serialize) -> Self {
        Self::body(serde_json::to_vec(value).expect("its keys are text"))
    }
}

impl Refusal {
    pub fn new(code: i32, remark: impl Into<String>) -> Self {
        Self { code, remark: remark.into(), hangs_up: false }
    }

    pub fn hanging_up(self, hangs_up: bool) -> Self {
        Self { hangs_up, ..self }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::NoTopic(_) => outcome::NO_TOPIC,
            Error::NoGroup(_) => outcome::NO_GROUP,
            Error::InvalidFilter { .. } => outcome::BAD_FILTER,
            Error::Closed { .. } | Error::SignIn(_) | Error::Denied { .. } => {
                outcome::NO_PERMISSION
            }
            Error::InvalidArgument(_) | Error::InvalidName { .. } => outcome::BAD_PARAMETER,
            Error::InvalidMessage(_)
            | Error::MessageTooLarge { .. }
            | Error::BatchTooLarge { .. }
            | Error::DelayTooLong { .. }
            | Error::DelayInTransaction => outcome::ILLEGAL_MESSAGE,
            Error::Stopping
            | Error::LogFailed(_)
            | Error::Deposed
            | Error::NotLeader { .. }
            | Error::NoLeader(_) => outcome::UNAVAILABLE,
            Error::DiskFull { .. } | Error::OverQuota { .. } => outcome::UNAVAILABLE,
            _ => outcome::FAILED,
        };
        Self::new(code, error.to_string())
    }
}

impl Ticket {
    pub fn of(request: &Command<'_>) -> Self {
        let wanted = request.flag & ONE_WAY == 0;
        Self { encoding: request.encoding, opaque: request.opaque, wanted }
    }

    pub fn write(
        self,
        out: &mut Vec<u8>,
        code: i32,
        remark: &str,
        fields: impl FnOnce(&mut FieldWriter<'_>),
        body: &[u8],
    ) {
        if self.wanted {
            let Self { encoding, opaque, .. } = self;
            Head { encoding, code, opaque, flag: RESPONSE, remark }.write(out, fields, body);
        }
    }

    pub fn reply(self, out: &mut Vec<u8>, reply: &Reply) {
        if reply.body.len() > BODY_BYTES_MAX {
            let remark = "the answer does not fit in a frame; ask the `apogee` command instead";
            return self.write(out, outcome::FAILED, remark, |_| {}, &[]);
        }
        let fields = |out: &mut FieldWriter<'_>| {
            reply.fields.iter().for_each(|(name, value)| out.text(name, value));
        };
        self.write(out, reply.code, &reply.remark, fields, &reply.body);
    }

    pub fn refuse(self, out: &mut Vec<u8>, refusal: &Refusal) {
        self.write(out, refusal.code, &refusal.remark, |_| {}, &[]);
    }
}

/// A header but for its fields.
#[derive(Clone, Copy, Debug)]
pub struct Head<'a> {
    pub encoding: Encoding,
    pub code: i32,
    pub opaque: i32,
    pub flag: i32,
    pub remark: &'a str,
}

impl Head<'_> {
    pub fn write(self, out: &mut Vec<u8>, fields: impl FnOnce(&mut FieldWriter<'_>), body: &[u8]) {
        let Self { encoding, code, opaque, flag, remark } = self;
        let start = out.len();
        out.put_u64(0);
        match encoding {
            Encoding::Json => {
                let mut digits = itoa::Buffer::new();
                let names = ["{\"code\":", ",\"flag\":", ",\"opaque\":", ",\"version\":"];
                for (name, number) in names.into_iter().zip([code, flag, opaque, VERSION.into()]) {
                    out.put_slice(name.as_bytes());
                    out.put_slice(digits.format(number).as_bytes());
                }
                if !remark.is_empty() {
                    out.put_slice(b",\"remark\":");
                    put_json(out, remark);
                }
                out.put_slice(b",\"language\":\"JAVA\",\"extFields\":{");
                fields(&mut FieldWriter { out, encoding, first: true });
                out.put_slice(b"}}");
            }
            Encoding::Binary => {
                out.put_i16(code as i16);
                out.put_u8(0);
                out.put_i16(VERSION);
                out.put_i32(opaque);
                out.put_i32(flag);
                out.put_u32(remark.len() as u32);
                out.put_slice(remark.as_bytes());
                let fields_start = out.len();
                out.put_u32(0);
                fields(&mut FieldWriter { out, encoding, first: true });
                patch_length(out, fields_start);
            }
        }
        patch_length(out, start + 4);
        out[start + 4] = encoding as u8;
        out.put_slice(body);
        patch_length(out, start);
    }
}

impl FieldWriter<'_> {
    pub fn text(&mut self, name: &str, value: &str) {
        self.name(name);
        match self.encoding {
            Encoding::Json => put_json(self.out, value),
            Encoding::Binary => self.plain_value(value.as_bytes()),
        }
    }

    /// Writes a value that holds nothing that JSON escapes.
    pub fn plain(&mut self, name: &str, value: &[u8]) {
        self.name(name);
        self.plain_value(value);
    }

    pub fn number(&mut self, name: &str, value: impl itoa::Integer) {
        self.plain(name, itoa::Buffer::new().format(value).as_bytes());
    }

    fn name(&mut self, name: &str) {
        match self.encoding {
            Encoding::Json => {
                self.out.put_slice(if std::mem::take(&mut self.first) { b"\"" } else { b",\"" });
                self.out.put_slice(name.as_bytes());
                self.out.put_slice(b"\":");
            }
            Encoding::Binary => {
                self.out.put_u16(name.len() as u16);
                self.out.put_slice(name.as_bytes());
            }
        }
    }

    fn plain_value(&mut self, value: &[u8]) {
        match self.encoding {
            Encoding::Json => {
                self.out.push(b'"');
                self.out.put_slice(value);
                self.out.push(b'"');
            }
            Encoding::Binary => {
                self.out.put_u32(value.len() as u32);
                self.out.put_slice(value);
            }
        }
    }
}

fn put_json(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("a vector takes any bytes");
}

/// Sets the four bytes at `at` to the count of those after them.
fn patch_length(out: &mut [u8], at: usize) {
    let length = (out.len() - at - 4) as u32;
    out[at..at + 4].copy_from_slice(&length.to_be_bytes());
}
