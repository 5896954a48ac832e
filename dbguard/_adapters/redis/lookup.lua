-- Looks an entry up. If it is not fresh, takes its key's lease and a place under any cap.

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

-- The header of an entry that is valid under `tags` and under those that it has inherited.
local function header_of(name, tags)
  local start = redis.pcall('GETRANGE', name, 0, 127)
  if type(start) ~= 'string' then
    return nil
  end
  local created, life, took, miss, stamp, more, rest =
    string.match(start, '^(%d+) (%d+) (%d+) ([01]) (%x+)([ %x]*)\n()')
  if not created then
    return nil
  end
  local version, count = string.match(more, '^ (%x+) (%d+)$')
  local payload = rest - 1 + (count or 0) * TAG_LENGTH
  local inherited = payload >= rest and redis.call('GETRANGE', name, rest - 1, payload - 1) or ''
  if stamp_of(with_inherited(tags, inherited)) == stamp then
    return {
      age = now - created, life = tonumber(life), took = tonumber(took),
      miss = miss, version = version, inherited = inherited, rest = payload,
    }
  end
end

local function take_place(lane, token)
  local places = of_type('zset', key('places', lane))
  redis.call('ZADD', places, now + LEASE, token)
  redis.call('PEXPIRE', places, LEASE)
end

function operations.begin(id, token, lane, cap, ttl, fresh_share, with_stale, version)
  local tags, entry = tags_from(10), key('entry', id)
  local stamp, header = stamp_of(tags), header_of(entry, tags)
  -- An entry made by another version of the code is stale. One made for another type is ignored.
  local outdated = header and header.version and header.version ~= version
  if outdated then
    header.life = 0
    header = string.sub(header.version, 9) == string.sub(version, 9) and header or nil
  end
  local function reply(verdict, with_copy)
    local found = { verdict, stamp or '', 0, 0 }
    if verdict ~= 'hit' then
      found[3] = math.max(0, redis.call('PTTL', key('shedding', lane)))
      found[4] = math.max(0, redis.call('PTTL', key('moving', lane)))
    end
    if header and with_copy then
      local payload = redis.call('GETRANGE', entry, header.rest, -1)
      found[5] = { math.max(0, header.age), header.life, header.took, header.miss, header.inherited, payload }
    end
    return found
  end
  if header and header.age >= 0 and header.age < math.min(header.life, tonumber(ttl)) * fresh_share then
    return reply('hit', true)
  end
  write_even_if_full()
  if not (header or outdated) then
    redis.call('DEL', entry)
  end
  for _, tag in ipairs(tags) do
    if not text(tag) then
      redis.call('SET', tag, token .. now, 'PX', LEASE)
    end
    keep_for(tag, LEASE)
  end
  stamp = stamp_of(tags)
  if tonumber(cap) == UNLISTED then
    return reply('go', false)
  end
  -- The lease's name includes the stamp, so nobody waits for a load that has been invalidated.
  local lease, places = key('lease', id, stamp), of_type('zset', key('places', lane))
  if redis.call('PTTL', lease) > 0 then
    return reply('busy', with_stale == '1')
  end
  if tonumber(cap) >= 0 then
    redis.call('ZREMRANGEBYSCORE', places, 0, now)
    if redis.call('ZCARD', places) >= tonumber(cap) then
      redis.call('SET', key('full', lane), 1, 'PX', 250)
      return reply('full', with_stale == '1')
    end
  end
  redis.call('DEL', lease)
  redis.call('SET', lease, token, 'NX', 'PX', LEASE)
  take_place(lane, token)
  redis.call('SET', key('claim', token), stamp, 'PX', LEASE)
  return reply('go', with_stale == '1')
end
