-- Takes a key's lease, and a place under any cap, for a worker that has found no fresh entry.

-- Milliseconds for which a lease or a place lasts. A running load renews both each second.
local LEASE = 3000
local FOR_EVER = -1
local UNLISTED = -2 -- a cap for a load that nobody is to wait for
local TAG_LENGTH = 32

local function keep_for(name, time)
  local left = redis.call('PTTL', name)
  if time == FOR_EVER then
    redis.call('PERSIST', name)
  elseif left >= 0 and left < time then
    redis.call('PEXPIRE', name, time)
  end
end

-- Each tag has a random token. An entry is valid while its tags have the tokens that they had when
-- it was loaded, so deleting a token invalidates the tag, and so does its eviction.

local function tags_from(first)
  local names = {}
  for i = first, #ARGV do
    names[#names + 1] = key('tag', ARGV[i])
  end
  if #names > 0 then
    names[#names + 1] = key('tag', 'all')
  end
  return names
end

local function stamp_of(tags)
  local tokens = {}
  for i, tag in ipairs(tags) do
    tokens[i] = text(tag)
    if not tokens[i] then
      return nil
    end
  end
  return #tags == 0 and '0' or string.sub(redis.sha1hex(table.concat(tokens, ' ')), 1, 16)
end

local function with_inherited(tags, inherited)
  local names = { unpack(tags) }
  for at = 1, #inherited, TAG_LENGTH do
    names[#names + 1] = key('tag', string.sub(inherited, at, at + TAG_LENGTH - 1))
  end
  if #tags == 0 and #names > 0 then
    names[#names + 1] = key('tag', 'all')
  end
  return names
end

-- The start of an entry, which differs between any two entries of one key.
local function start_of(entry)
  local start = redis.pcall('GETRANGE', entry, 0, 63)
  return type(start) == 'string' and start or ''
end

local function take_place(lane, token)
  local places = of_type('zset', key('places', lane))
  redis.call('ZADD', places, now + LEASE, token)
  redis.call('PEXPIRE', places, LEASE)
end

-- `seen` is the start of the entry that the worker has read, and could not use.
function operations.begin(id, token, lane, cap, seen)
  local tags, stamp = tags_from(7), ''
  local start = start_of(key('entry', id))
  if start ~= '' and start ~= seen and tonumber(cap) ~= UNLISTED then
    return { 'changed', stamp }
  end
  write_even_if_full()
  for _, tag in ipairs(tags) do
    if not text(tag) then
      redis.call('SET', tag, token .. now, 'PX', LEASE)
    end
    keep_for(tag, LEASE)
  end
  stamp = stamp_of(tags)
  if tonumber(cap) == UNLISTED then
    return { 'go', stamp }
  end
  -- The lease's name includes the stamp, so nobody waits for a load that has been invalidated.
  local lease, places = key('lease', id, stamp), of_type('zset', key('places', lane))
  if redis.call('PTTL', lease) > 0 then
    return { 'busy', stamp }
  end
  if tonumber(cap) >= 0 then
    redis.call('ZREMRANGEBYSCORE', places, 0, now)
    if redis.call('ZCARD', places) >= tonumber(cap) then
      return { 'full', stamp }
    end
  end
  redis.call('DEL', lease)
  redis.call('SET', lease, token, 'NX', 'PX', LEASE)
  take_place(lane, token)
  redis.call('SET', key('claim', token), stamp, 'PX', LEASE)
  return { 'go', stamp }
end
