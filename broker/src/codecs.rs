//! Undoes a producer's compression, for consumers that cannot.

use std::io::Read;

use apogee_proto::v1::Codec;

/// The plain body, or `None` if it is not compressed. One that is damaged, or would be longer than
/// `bytes_max`, gives the name of its codec.
pub fn inflate(codec: i32, body: &[u8], bytes_max: usize) -> Result<Option<Vec<u8>>, &'static str> {
    let (name, decoder): (_, Box<dyn Read>) = match Codec::try_from(codec).map_err(|_| "unknown")? {
        Codec::None => return Ok(None),
        Codec::Zlib => ("zlib", Box::new(flate2::read::ZlibDecoder::new(body))),
        Codec::Gzip => ("gzip", Box::new(flate2::read::MultiGzDecoder::new(body))),
        Codec::Lz4 => ("lz4", Box::new(lz4_flex::frame::FrameDecoder::new(body))),
        Codec::Zstd => {
            ("zstd", Box::new(ruzstd::decoding::StreamingDecoder::new(body).map_err(|_| "zstd")?))
        }
    };
    let mut plain = Vec::new();
    match decoder.take(bytes_max as u64 + 1).read_to_end(&mut plain) {
        Ok(bytes) if bytes <= bytes_max => Ok(Some(plain)),
        _ => Err(name),
    }
}
