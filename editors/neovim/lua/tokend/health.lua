-- :checkhealth tokend

local server = require("tokend.server")

local M = {}

local PATIENCE_MS = 10000

local function say(level, ...)
  local health = vim.health or require("health");
  (health[level] or health["report_" .. level])(...) -- the names changed in Neovim 0.10
end

-- The server's account of itself, or nil and why there is none.
local function ask_status()
  local run, failure = server.start()
  if not run then
    return nil, failure
  end
  local ended, status, complaint
  server.request("tokend/status", vim.empty_dict(), function(...)
    ended, status, complaint = true, ...
  end)
  vim.wait(PATIENCE_MS, function()
    return ended
  end)
  return status, complaint or select(2, server.start()) or "the server has not answered yet; it may still be installing"
end

local function check_model(ready)
  say("ok", ("%s is loaded, with a context of %d tokens"):format(ready.model.name, ready.model.context))
  if not vim.tbl_contains(ready.features, "infill") then
    say("warn", "it has no fill-in-the-middle tokens, so suggestions see only the text before the cursor")
  end
  if not vim.tbl_contains(ready.features, "chat") then
    say("warn", "it has no chat template, so rewrites need `--rewrite-model`")
  end
end

function M.check()
  say("start", "tokend")
  if not server.command() then
    return say("error", "the plugin is not set up", { 'call require("tokend").setup()' })
  end
  say("info", "command: " .. table.concat(server.command(), " "))
  local status, failure = ask_status()
  if not status then
    return say("error", failure)
  end
  say("ok", ("tokend %s answers"):format(status.version))
  if status.error then
    say("error", status.error, { ":TokendRestart tries again" })
  elseif status.ready then
    check_model(status.ready)
  else
    say("info", server.progress() or "the model is not loaded yet")
  end
  if vim.g.tokend_off then
    say("warn", "g:tokend_off has turned automatic suggestions off")
  end
end

return M
