-- Asks for a suggestion wherever the cursor comes to rest in insert mode.

local daemon = require("tokend.daemon")
local ghost = require("tokend.ghost")

local M = {}

local current -- { place, text, cancel }: the one suggestion that is still wanted
local sessions = {} -- by buffer
local last_complaint

-- The process id keeps editors apart when they share a daemon.
local function session_of(buffer)
  sessions[buffer] = sessions[buffer] or ("nvim-%d-%d"):format(vim.fn.getpid(), buffer)
  return sessions[buffer]
end

local function infill(place, lines_before, lines_after, files)
  -- The start moves in strides, since a prefix that slid with the cursor would never be found in the cache.
  local stride = math.max(1, math.floor(lines_before / 2))
  local first = math.max(0, math.ceil((place.row - lines_before) / stride) * stride)
  local above = vim.api.nvim_buf_get_lines(place.buffer, first, place.row, false)
  local below = vim.api.nvim_buf_get_lines(place.buffer, place.row + 1, place.row + 1 + lines_after, false)
  table.insert(above, place.before)
  table.insert(below, 1, place.after)
  return {
    prefix = table.concat(above, "\n"),
    suffix = table.concat(below, "\n") .. "\n",
    files = #files > 0 and files or nil,
  }
end

-- What is left of the suggestion at `place`; nil unless the user has only typed its beginning.
local function remainder(suggestion, place)
  local origin = suggestion.place
  if place.buffer ~= origin.buffer or place.row ~= origin.row or place.after ~= origin.after then
    return nil
  end
  local whole = origin.before .. suggestion.text
  return #place.before >= #origin.before and vim.startswith(whole, place.before) and whole:sub(#place.before + 1) or nil
end

local function redraw()
  local place = ghost.place()
  ghost.show(place, remainder(current, place) or "")
end

local function request(suggestion, config, lines_before, lines_after)
  local place = suggestion.place
  suggestion.cancel = daemon.send({
    op = "generate",
    session = session_of(place.buffer),
    priority = "interactive",
    supersede = true,
    infill = infill(place, lines_before, lines_after, config.files(place.buffer)),
    heal = true,
    max_tokens = config.max_tokens,
    max_lines = place.after:find("%S") and 1 or config.max_lines,
    min_indent = #place.before:match("^%s*"),
  }, function(event)
    if suggestion ~= current then
      return
    elseif event.event == "token" then
      suggestion.text = suggestion.text .. event.text:gsub("\r", "")
      redraw()
    elseif event.code == "context_overflow" and lines_before + lines_after > 0 then
      request(suggestion, config, math.floor(lines_before / 2), math.floor(lines_after / 2))
    elseif event.event == "error" then
      M.dismiss()
      if event.code ~= last_complaint then -- not again at every keystroke
        last_complaint = event.code
        daemon.report(event.message)
      end
    end
  end)
end

local function wanted()
  return vim.fn.mode() == "i"
    and vim.bo.buftype == ""
    and vim.fn.pumvisible() == 0
    and not (vim.b.tokend_off or vim.g.tokend_off)
end

function M.dismiss()
  if current and current.cancel then
    current.cancel()
  end
  current = nil
  ghost.hide()
end

function M.follow_cursor(config)
  local place = ghost.place()
  if current and (vim.deep_equal(place, current.place) or (remainder(current, place) or "") ~= "") then
    return redraw()
  end
  M.dismiss()
  local suggestion = { place = place, text = "" }
  current = wanted() and suggestion or nil
  vim.defer_fn(function()
    if suggestion == current then
      request(suggestion, config, config.lines_before, config.lines_after)
    end
  end, config.debounce_ms)
end

function M.forget(buffer)
  if sessions[buffer] and daemon.is_running() then
    daemon.send({ op = "drop", session = sessions[buffer], supersede = true })
  end
  sessions[buffer] = nil
end

return M
